from kvkeep_server.cli import main

main()
