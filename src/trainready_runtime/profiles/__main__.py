"""`python -I -m trainready_runtime.profiles`: runs the check that the job on stdin names."""

from trainready_runtime.jobs.profile_check import main

if __name__ == "__main__":
    main()
