"""A typical `.env` file of a web project. Every value is fictitious."""

WEBHOOK_SECRET = "whsec_" + "Zx9Kq2Lm7Tv4" * 3
DOTENV = f"""\
DEBUG=true
PORT=8080
APP_NAME=storefront
TOKEN_TTL=15minutes
DB_PASSWORD=sunshine2019
export JWT_SECRET="correct horse battery"
STRIPE_WEBHOOK={WEBHOOK_SECRET}
REDIS_URL=redis://:tr0ub4dor@cache:6379/0
smtp_pass='p@ss#w0rd'
ADMIN_PW=hunter2 # temporary
HASH_SALT=pepperminttea
MAILER=9f8e7d6c5b4a39281706f5e4d3c2b1a0
ALERTS_URL=https://hooks.example.com/services/T01/B02/Qw3rTy7uIo9pAs1dFg5hJk2l
# OLD_PASSWORD=moonlight2018
"""
SECRET_VALUES = [
    "sunshine2019",
    "correct horse battery",
    WEBHOOK_SECRET,
    "tr0ub4dor",
    "p@ss#w0rd",
    "hunter2",
    "pepperminttea",
    "9f8e7d6c5b4a39281706f5e4d3c2b1a0",
    "Qw3rTy7uIo9pAs1dFg5hJk2l",
    "moonlight2018",
]


def find_leaks(text):
    return [value for value in SECRET_VALUES if value in text]


def read_all_files(*directories):
    paths = (path for directory in directories for path in directory.rglob("*") if path.is_file())
    return "\n".join(path.read_bytes().decode(errors="replace") for path in paths)
