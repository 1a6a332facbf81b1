"""`dfbnet package`: a bundle in the form that another runtime serves."""
