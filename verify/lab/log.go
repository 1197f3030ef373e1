package lab

import (
	"encoding/json"
	"strings"
)

// LogEntry is the part of a log line that is meant for people.
type LogEntry struct {
	Level   string `json:"level"`
	Message string `json:"msg"`
	Error   string `json:"error"`
}

// ParseLog reads a line of the daemon's log. One that is not JSON is all message.
func ParseLog(line string) (entry LogEntry) {
	if json.Unmarshal([]byte(line), &entry) != nil {
		return LogEntry{Message: strings.TrimSpace(line)}
	}
	return entry
}
