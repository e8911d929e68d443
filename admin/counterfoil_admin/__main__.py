"""`python -m counterfoil_admin`, which is the same as the `counterfoil` command."""

from counterfoil_admin.cli.main import main

main()
