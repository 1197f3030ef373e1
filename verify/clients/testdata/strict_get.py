"""Prints what a URL returns. It checks certificates as strictly as Python does by default since 3.13."""
import ssl
import sys
import urllib.request

context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
print(urllib.request.urlopen(sys.argv[1], context=context, timeout=60).read().decode())
