# For `ray job submit --working-dir .` from the repository root, which uploads the package.
# Each node installs missing dependencies once. Add no credentials: `ray job list` shows this file.
pip:
  - -r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/requirements.txt
excludes:
  - /.git
  - /tests
  - /docs
config:
  setup_timeout_seconds: 1800  # torch is large
