from expertd.cli import main

main()
