"""What the other parts stand on. Nothing here imports them."""
