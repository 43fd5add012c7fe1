"""Issues TLS certificates for servers and clients on loopback."""

from program import run_tool


def issue_certificate(directory, name, issuer=None):
    """Writes NAME.crt and NAME.key for the host `name`, and returns the flags that select them.

    `issuer` names an earlier certificate in `directory`. The default is a self-signed certificate.
    """
    key_flags = ("-newkey", "rsa:2048", "-nodes", "-keyout", f"{name}.key")
    subject_flags = ("-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name},IP:127.0.0.1")
    issuer_flags = ("-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key") if issuer else ()
    flags = (*key_flags, *subject_flags, *issuer_flags, "-out", f"{name}.crt")
    run_tool("openssl", "req", "-x509", *flags, cwd=directory)
    return "--tls-cert", directory / f"{name}.crt", "--tls-key", directory / f"{name}.key"
