"""Whether training ends at the same loss with 16-bit and 8-bit state as with float32."""
