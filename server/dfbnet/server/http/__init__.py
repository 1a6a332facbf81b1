"""dfbnet's own routes, and what every HTTP route shares."""
