"""Eight samples side by side in SIMD lanes: the number types, their arrays, and the chain rule on them."""
