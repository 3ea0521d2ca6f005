"""`eval`, `calibrate` and `distill`. Each imports its machinery only when it runs."""

import typer

commands = typer.Typer()
