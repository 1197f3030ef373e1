package policy

// Interception is what the settings say about decrypting connections and about the chained proxy.
type Interception struct {
	// Enabled lets vaults put credentials into requests.
	Enabled bool

	// HasCA says that there is a certificate authority to sign leaves with.
	HasCA bool

	// ExtraPorts carry HTTP and HTTPS, beside 80 and 443.
	ExtraPorts Ports

	// PassThrough holds the names that are never decrypted.
	PassThrough List

	// Chained sends what is allowed on the intercepted ports through another proxy, except to ChainBypass.
	Chained     bool
	ChainBypass List
}

// BoundHosts is what the evaluator needs to know of a subject's vault.
type BoundHosts interface {
	// Binds reports whether a credential binding covers a host, over TLS or in plain text.
	Binds(tls bool, host Name) bool
}

// InterceptedPorts are the ports on which requests can be read.
func (p *Pod) InterceptedPorts() Ports {
	return MergePorts(append(PortsOf(PortHTTP, PortHTTPS), p.Interception.ExtraPorts...)...)
}

// Intercepted reports whether the subject's TCP on the intercepted ports goes
// through the proxy, even if the subject is not Proxied.
func (e Evaluator) Intercepted() bool { return e.Vault != nil || e.Pod.Interception.Chained }
