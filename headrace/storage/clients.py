"""obstore's clients, with each store's endpoint and credentials from their usual places."""

from __future__ import annotations

import datetime
import functools
import os
from typing import Any

from headrace.extras import import_extra
from headrace.storage.base import StorageError

RETRIES = {
    "max_retries": 8,
    "retry_timeout": datetime.timedelta(seconds=120),
    "backoff": {
        "init_backoff": datetime.timedelta(milliseconds=50),
        "max_backoff": datetime.timedelta(seconds=4),
        "base": 2,
    },
}
TIMEOUTS = {"timeout": "1h", "read_timeout": "60s"}
ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
CREDENTIALS_ADVICE = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS to a key file, or run `gcloud auth "
    "application-default login`. A public bucket needs GOOGLE_SKIP_SIGNATURE=true.",
    "az": "Set AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or "
    "AZURE_STORAGE_SAS_TOKEN. A public container needs AZURE_SKIP_SIGNATURE=true.",
}
SHORTEST_SECRET = 12


class AccessDenied(StorageError):
    pass


def obstore() -> Any:
    return import_extra("obstore", "remote", "Reading a URL")


def web_client(url: str, headers: dict[str, str]) -> Any:
    options = {**TIMEOUTS, "allow_http": True, "default_headers": headers}
    return obstore().store.HTTPStore.from_url(url, client_options=options, retry_config=RETRIES)


def bucket_client(url: str, region: str | None) -> Any:
    """`region` is the one that S3 has named for the bucket, which beats any setting."""
    stores, cloud = obstore().store, _cloud_of(url)
    endpoint = next(filter(None, map(os.environ.get, ENDPOINT_VARIABLES[cloud])), "")
    options = {
        "retry_config": RETRIES,
        "client_options": {**TIMEOUTS, "allow_http": endpoint.lower().startswith("http://")},
    }
    try:
        if cloud != "s3":
            return stores.from_url(url, **options)
        stated = {"endpoint": endpoint, "region": region or os.environ.get("AWS_REGION")}
        settings = {**_s3_profile(), **{name: value for name, value in stated.items() if value}}
        return stores.S3Store.from_url(url, **options, **settings)
    except obstore().exceptions.BaseError as error:
        raise no_credentials(url, str(error)) from None


def no_credentials(url: str, cause: str) -> StorageError:
    advice, cause = CREDENTIALS_ADVICE[_cloud_of(url)], _redacted(cause).partition("\n")[0]
    return StorageError(f"There are no usable credentials for {url} ({cause[:300]}). {advice}")


def _cloud_of(url: str) -> str:
    return url[:2] if url[:2] in ("s3", "gs") else "az"


def _redacted(text: str) -> str:
    """obstore quotes what it was given, which may be a key where it wanted a key file's path."""
    for name, value in os.environ.items():
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return text


def _s3_profile() -> dict[str, Any]:
    """obstore reads keys from the environment. Profiles, SSO and roles take boto3."""
    if "AWS_ACCESS_KEY_ID" in os.environ:
        return {}
    boto3 = import_extra("boto3", "remote", "Finding S3 credentials")
    from botocore.exceptions import BotoCoreError

    try:
        session = boto3.Session()
        credentials = session.get_credentials()
    except BotoCoreError as error:
        raise AccessDenied(f"Cannot find the S3 credentials: {error}. Check AWS_PROFILE.") from None
    if credentials is None:
        return {"skip_signature": True}
    region = {"region": session.region_name} if session.region_name else {}
    return {"credential_provider": functools.partial(_current_keys, credentials), **region}


def _current_keys(credentials: Any) -> dict[str, Any]:
    """obstore asks again shortly before the expiry. Its own provider for boto3 says 30 minutes
    whatever the truth, which botocore has no public name for."""
    keys = credentials.get_frozen_credentials()
    expiry = credentials._expiry_time if hasattr(credentials, "refresh_needed") else None
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": expiry and expiry.astimezone(datetime.timezone.utc),
    }
