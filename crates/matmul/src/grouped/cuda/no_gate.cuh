// Stands in for the gate in a kernel that has none.
DEVICE float gated(float, float) { return not_a_number(); }
