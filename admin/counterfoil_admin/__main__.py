from counterfoil_admin.cli.main import main

main()
