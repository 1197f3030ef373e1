# The sidecar that OpenSandbox's server injects gets no rules volume, so this
# image carries the operator's rules. Edit rules/, then from this folder:
#   docker build --build-arg EGRESS_IMAGE=YOUR_EGRESS_IMAGE -t YOUR_HARDENED_IMAGE .
ARG EGRESS_IMAGE=fastlet-egress
FROM ${EGRESS_IMAGE}
COPY rules/ /var/egress/rules/
# A typo fails the build, instead of every new sandbox.
RUN ["/bin/egress", "check", "/var/egress/rules"]
