"""A certificate made for a test, and a TLS server on loopback that bears it."""

import datetime
import socket
import ssl
import threading
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def certificate(folder, name):
    """The file that a client must trust, and a server's context."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]), datetime.timedelta(days=1)
    made = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    made = made.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (trusted := folder / "certificate.pem").write_bytes(made.public_bytes(pem))
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "key.pem").write_bytes(secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(trusted, folder / "key.pem")
    return trusted, context


class TlsServer:
    """Sends back whatever its one client sends."""

    def __init__(self, folder, name):
        self._name, (self._trusted, self._context) = name, certificate(folder, name)
        self._listener = socket.create_server(("127.0.0.1", 0))

    def __enter__(self):
        threading.Thread(target=self._echo, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.close()

    def _echo(self):
        with suppress(OSError), self._context.wrap_socket(self._listener.accept()[0], server_side=True) as client:
            while data := client.recv(65536):
                client.sendall(data)

    def connect(self):
        plain = socket.create_connection(self._listener.getsockname())
        return ssl.create_default_context(cafile=self._trusted).wrap_socket(plain, server_hostname=self._name)
