from jetfleet_agent.cli import main

main()
