"""Other trainers' configs, written as fstep's."""
