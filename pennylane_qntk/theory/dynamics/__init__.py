"""How gradient descent proceeds, given a kernel and its first corrections."""
