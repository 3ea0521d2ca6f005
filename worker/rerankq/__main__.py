from rerankq.cli.app import main

main()
