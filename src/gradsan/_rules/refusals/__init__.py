"""The errors whose message says what is wrong. These rules find the tensor and the lines that it is about."""
