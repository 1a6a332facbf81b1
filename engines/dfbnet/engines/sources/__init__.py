"""Where stored images come from: folders, buckets, tar shards and lists of paths."""
