from tokenplane_engine.frontends.cli.app import main

main()
