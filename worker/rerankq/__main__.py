"""The entry point for `python -m rerankq`."""

from rerankq.cli.app import main

main()
