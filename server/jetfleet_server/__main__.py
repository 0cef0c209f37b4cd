from jetfleet_server.cli.main import main

main()
