# Some versions of the pool controller force this account on their pods, and
# others set none. The template names it, so that both kinds behave alike.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fast-sandbox-fastlet
