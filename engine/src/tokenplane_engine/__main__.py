from tokenplane_engine.cli.app import main

main()
