"""Loading a user's model, its weights and its labels."""
