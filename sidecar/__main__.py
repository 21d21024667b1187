from killcord.sidecar.cli.main import main

main()
