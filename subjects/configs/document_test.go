package configs

import (
	"strings"
	"testing"
)

func document(policy string) string { return `{"config":{"network_policy":` + policy + `}}` }

func mustParse(t *testing.T, id, text string) Config {
	t.Helper()
	c, err := Parse(id, []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestParseTakesEveryDialect(t *testing.T) {
	for _, policy := range []string{`{"egress":null,"defaultAction":"allow"}`, `{"allow_out":["a.test"]}`, `{"egress_ip":["192.0.2.0/24"]}`} {
		c := mustParse(t, "team", "\ufeff\r\n"+document(" "+policy)+"\r\n")
		if c.ID != "team" || c.Policy().String() != policy {
			t.Errorf("%s: got %s under %q", policy, c.Policy(), c.ID)
		}
	}
	if mustParse(t, "team", `{"id":"team","readOnly":true,"config":{"network_policy":{}}}`).ReadOnly {
		t.Error("a document made itself read-only")
	}
}

func TestParseNamesTheFieldAtFault(t *testing.T) {
	for text, want := range map[string]string{
		"":                                     "empty",
		"null":                                 "config: want an object",
		"[]":                                   "want an object",
		document("{}") + "x":                   "line 1",
		`{"description":[]}`:                   "description: want a string",
		`{"network_policy":{}}`:                "network_policy: unknown field",
		`{"id":"other","config":{}}`:           "id: ",
		`{"config":"{}"}`:                      "config: want an object",
		`{"config":{}}`:                        "config.network_policy: required",
		document("null"):                       "config.network_policy: required",
		document(`"{}"`):                       "config.network_policy: want an object",
		document(`{"egress_ips":[]}`):          "config.network_policy: egress_ips",
		document(`{"dns":[],"allow_out":[]}`):  "cannot be mixed",
		document(`{"sandbox_config_id":"b"}`):  "cannot name another",
		document(`{},"Network_Policy":{}`):     "config.network_policy: given twice",
		strings.Repeat(" ", MaxDocumentSize+1): "at most",
	} {
		if _, err := Parse("team", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", text, err, want)
		}
	}
}

func TestParseFleetNamesEveryKeyAtFault(t *testing.T) {
	_, err := ParseFleet(map[string][]byte{"good": []byte(document("{}")), "a": nil, "-b": []byte(document("{}"))})
	if err == nil || !strings.Contains(err.Error(), "config.a.json: ") || !strings.Contains(err.Error(), "config.-b.json: id: ") || strings.Contains(err.Error(), "good") {
		t.Errorf("got %v", err)
	}
}
