"""Private Keras, and what differs between backends. No other part uses a private name."""
