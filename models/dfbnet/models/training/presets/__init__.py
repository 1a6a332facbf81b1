"""Training presets: what one holds, and those that come with dfbnet."""
