from vramfit.cli.main import main

main()
