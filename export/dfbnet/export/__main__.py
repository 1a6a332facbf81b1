"""`python -m dfbnet.export` is `export-engines`."""

from dfbnet.export.commands import main

main()
