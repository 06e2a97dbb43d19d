from kvferry.cli.main import main

main()
