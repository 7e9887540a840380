"""Throwaway certificates."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from coterie.tls import TlsFiles


def make_certificates(folder: Path, names: Iterable[str] = ()) -> TlsFiles:
    """A new authority, and one certificate from it for servers and clients on loopback or at the DNS `names`."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Coterie throwaway authority")])
    now = datetime.now(UTC)

    def draft(subject: x509.Name, owner: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        is_authority = owner is authority_key
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(issuer)
            .public_key(owner.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=365))
            .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(owner.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False)
        )

    hosts = [x509.IPAddress(ip_address("127.0.0.1")), *map(x509.DNSName, ["localhost", *names])]
    purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    # No common name: etcd would take it for a user, and a test of passwords would prove nothing.
    certificate = (
        draft(x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Coterie")]), key)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
    )

    folder.mkdir(parents=True, exist_ok=True)
    ca_file, cert_file, key_file = (folder.resolve() / name for name in ("ca.pem", "cert.pem", "key.pem"))
    for path, unsigned in ((ca_file, draft(issuer, authority_key)), (cert_file, certificate)):
        path.write_bytes(unsigned.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM))
    key_file.touch(mode=0o600)
    key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return TlsFiles(ca=str(ca_file), cert=str(cert_file), key=str(key_file))
