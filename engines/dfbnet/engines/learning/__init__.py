"""All that servers and a learner share. They talk only through files, so any of them may die."""
