// For a matrix product's epilogue. It rounds as `swiglu.cu` does for a packed input.
DEVICE float gated(float gate, float up) { return gate * sigmoid(gate) * up; }
