# shellcheck shell=bash
# Each function does one client's usual work against hosts under $DOMAIN, and fails unless the result is whole.
# It runs in an empty folder. Retries are off, so that they cannot hide a connection that the firewall broke.
# The machine's own settings are left out, as they may name a mirror or a proxy. $SSL_CERT_FILE holds the lab's CAs.

export GIT_CONFIG_NOSYSTEM=1
python=/usr/bin/python3 # the one that has the distribution's modules

# count_is NUMBER PATH...
count_is() {
	(($# - 1 == $1)) || { echo "want $1, got: ${*:2}"; return 1; }
}

pip_install() {
	PIP_CONFIG_FILE=/dev/null $python -m pip install --quiet --retries 0 --disable-pip-version-check --no-compile \
		--cert "$SSL_CERT_FILE" --index-url "https://pypi.$DOMAIN/simple/" --target site app
	count_is 21 site/*.py
}

npm_install() {
	echo '{}' >package.json
	npm install --globalconfig no-such-file --fetch-retries 0 --no-audit --no-fund --no-update-notifier \
		--cafile "$SSL_CERT_FILE" --registry "https://npm.$DOMAIN/npm/" app
	count_is 201 node_modules/*/package.json
}

go_download() {
	GOPROXY=https://goproxy.$DOMAIN/go GOSUMDB=off GOTOOLCHAIN=local go mod download -modcacherw example.test/app@v1.0.0
	test -s go/pkg/mod/example.test/app@v1.0.0/go.mod
}

apt_download() {
	mkdir -p etc/apt/{apt.conf,preferences}.d var/lib/apt/lists/partial var/cache/apt
	echo "deb [trusted=yes] http://deb.$DOMAIN/debian /" >etc/apt/sources.list
	echo "Dir \"$PWD\"; Dir::State::status \"/dev/null\"; APT::Sandbox::User root; Acquire::Retries 0;" >apt.conf
	export APT_CONFIG=$PWD/apt.conf
	apt-get update --error-on=any
	apt-get download app
	test -s app_1_all.deb
}

clone() {
	GIT_SSH_COMMAND='ssh -F none -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o PubkeyAuthentication=no' \
		git clone --quiet "$1"
	test -s app/data
}

git_over_https() { clone "https://git.$DOMAIN/app.git"; }
git_over_ssh() { clone "git@git.$DOMAIN:app.git"; }
git_over_ssh_on_443() { clone "ssh://git@git.$DOMAIN:443/app.git"; }

# psql connects twice, and each time has to get past the first address.
psql_query() {
	psql --no-psqlrc --host "db.$DOMAIN" --command 'select 1' --command '\connect' --command 'select 2' | grep -cx DONE | grep -x 2
}

grpc_over_tls() { GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=$SSL_CERT_FILE $python "$TESTDATA/grpc_echo.py" "grpc.$DOMAIN:443"; }
grpc_in_cleartext() { $python "$TESTDATA/grpc_echo.py" "grpc.$DOMAIN:80"; }

websocket_echo() { $python "$TESTDATA/websocket_echo.py" "wss://ws.$DOMAIN/socket" "ws://ws.$DOMAIN/socket"; }

# split_roots puts each of the lab's CAs in a file root-N, as some stores take only one from a file.
split_roots() { csplit --quiet --elide-empty-files --prefix root- "$SSL_CERT_FILE" '/BEGIN CERTIFICATE/' '{*}'; }

# In the lab everyone is root, and Chromium's own sandbox does not run as root.
browse() {
	split_roots
	mkdir -p .pki/nssdb
	for root in root-*; do certutil -d sql:.pki/nssdb -A -t C,, -n "$root" -i "$root"; done
	chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --user-data-dir=profile --no-first-run \
		--disable-background-networking --disable-component-update --disable-sync --disable-quic --dump-dom "$@" 2>/dev/null
}

# Without HTTP/2 the page takes six connections to each of its 30 hosts, all at once.
chromium_page() {
	browse --disable-http2 "https://www.$DOMAIN/page" | grep -oE '[0-9]+ images loaded' | tee count
	grep -qx '180 images loaded' count
}

# The rest need a token, which none of them has.

curl_http1_user() { curl --silent --show-error --http1.1 --write-out ' %{http_version}' "https://api.$DOMAIN/user" | grep -x 'signed in 1.1'; }
curl_http2_user() { curl --silent --show-error --http2 --write-out ' %{http_version}' "https://api.$DOMAIN/user" | grep -x 'signed in 2'; }
chromium_user() { browse "https://api.$DOMAIN/user" | grep 'signed in'; }

node_user() {
	NODE_EXTRA_CA_CERTS=$SSL_CERT_FILE node --eval 'fetch(process.argv[1]).then(reply => reply.text()).then(console.log)' "https://api.$DOMAIN/user" |
		grep -x 'signed in'
}

python_user() { $python "$TESTDATA/strict_get.py" "https://api.$DOMAIN/user" | grep -x 'signed in'; }

java_user() {
	split_roots
	for root in root-*; do keytool -importcert -noprompt -keystore roots -storepass public -alias "$root" -file "$root"; done
	java -XX:TieredStopAtLevel=1 -Djavax.net.ssl.trustStore=roots -Djavax.net.ssl.trustStorePassword=public \
		"$TESTDATA/Get.java" "https://api.$DOMAIN/user" | grep -x 'signed in'
}

server_sent_events() {
	curl --silent --show-error --fail --no-buffer --max-time 60 "https://api.$DOMAIN/events" | while read -r field value; do
		[[ $field == data: ]] || continue
		curl --silent --show-error --fail "https://api.$DOMAIN/acknowledge"
		echo "$value"
	done | xargs | grep -x '0 1 2'
}

# git_push BRANCH REPOSITORY... clones the first repository, and pushes a commit of 2 MB to each.
git_push() {
	clone "https://git.$DOMAIN/$2"
	head -c 2000000 /dev/urandom >app/data
	git -C app -c user.name=lab -c user.email=lab@example.test commit --quiet --all --message "$1"
	for repository in "${@:2}"; do
		git -C app push --quiet "https://git.$DOMAIN/$repository" "HEAD:refs/heads/$1"
	done
}
