package commands

import (
	"net/http"
	"testing"
)

func TestDidYouMean(t *testing.T) {
	fakeDaemon(t, replies{"GET find?subject=wbe-1": `{"similar":["web-1"]}`}.ServeHTTP)
	egress(t, "stauts").want(2, `unknown command "stauts" for "egress"; did you mean status?`)
	egress(t, "flwos", "--to", "a.test").want(2, "did you mean flows?")
	egress(t, "reqest").want(2, "see egress --help")
	egress(t, "completion", "zhs").want(2, "did you mean zsh?")
	egress(t, "events", "--folow").want(2, "unknown flag: --folow; did you mean --follow?")
	egress(t, "events", "-json").want(2, "did you mean --json?")
	egress(t, "events", "--colour").want(2, "see egress events --help")
	for _, args := range [][]string{{"subjects"}, {"quarantine"}, {"events", "--subject"}, {"flows", "--subject"}} {
		egress(t, append(args, "wbe-1")...).want(2, "did you mean web-1?")
		egress(t, append(args, "nobody")...).want(2, "there is no subject", "!did you mean")
	}
}

func TestCompletion(t *testing.T) {
	c := newCluster(t)
	fakeDaemon(t, replies{"GET subjects": `{"subjects":[{"uid":"web-1","name":"shop"},{"uid":"web-2","name":"$(id)"},{"uid":"web$(id)"},{"uid":"db"}]}`}.ServeHTTP)
	egress(t, "completion", "bash").want(0, "__start_egress")
	for _, args := range [][]string{{"quarantine"}, {"subjects"}, {"explain"}, {"flows", "--subject"}} {
		wantEqual(t, egress(t, append(append([]string{"__complete"}, args...), "we")...).want(0).stdout, "web-1\tshop\nweb-2\n:4\n")
	}
	wantEqual(t, egress(t, "__complete", "quarantine", "--pool", "p", "").want(0).stdout, ":4\n")
	wantEqual(t, c.calls(), "")
}

func TestStatusOfADaemonThatIsStarting(t *testing.T) {
	server := fakeDaemon(t, func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "waits for the operator's rules", http.StatusServiceUnavailable)
	})
	egress(t, "status").want(1, "error:", "waits for the operator's rules")
	egress(t, "status", "--json").want(1, `"problems": [`)
	server.Close()
	egress(t, "status").want(2, "egress does not answer")
}
