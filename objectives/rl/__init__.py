"""The rollouts and rewards that the on-policy methods share."""
