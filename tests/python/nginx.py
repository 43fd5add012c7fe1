"""Runs nginx without privileges, with all of its files in one directory."""

from contextlib import contextmanager

from program import Process, wait_until

CONFIGURATION = """
user root;  # Ignored unless the tests run as root, for which the default group may not exist.
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  {directives}
}}
"""


@contextmanager
def run_nginx(directory, directives):
    """`directives` are those of the `http` block."""
    (directory / "nginx.conf").write_text(CONFIGURATION.format(directives=directives))
    flags = ("-p", directory, "-c", directory / "nginx.conf", "-e", "stderr")
    with Process(*flags, program="nginx"):
        wait_until((directory / "nginx.pid").exists)
        yield
