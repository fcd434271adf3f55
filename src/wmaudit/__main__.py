from wmaudit.cli import main

main()
