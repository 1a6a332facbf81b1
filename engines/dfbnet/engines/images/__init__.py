"""Finding images, and turning them into the pixels that a model takes."""
