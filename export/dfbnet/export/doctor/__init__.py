"""`dfbnet doctor`: what can run on this machine, whether it is right, and how fast."""
