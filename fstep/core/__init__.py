"""The functional core: sums, the reducer, the step, the state and keyed randomness. It needs only torch."""
