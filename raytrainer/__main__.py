from raytrainer.cli import main

main()
