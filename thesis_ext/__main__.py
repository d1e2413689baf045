from thesis_ext.cli import main

main()
