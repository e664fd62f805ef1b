"""One authority for the whole run, and what it signs."""

import ssl

import trustme

AUTHORITY = trustme.CA()


def write_certificate(directory, name="first"):
    """Returns the settings that serve it."""
    issued = AUTHORITY.issue_cert("127.0.0.1", common_name=name)
    issued.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    issued.private_key_pem.write_to_path(directory / "key.pem")
    return {"certfile": directory / "cert.pem", "keyfile": directory / "key.pem"}


def client_context(identity=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    AUTHORITY.configure_trust(context)
    if identity is not None:
        identity.configure_cert(context)
    return context


TRUSTING = client_context()
