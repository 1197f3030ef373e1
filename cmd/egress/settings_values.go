package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap/zapcore"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
)

// into returns a function that parses text into the field. Invalid text leaves the field unchanged.
func into[T any](field *T, parse func(string) (T, error)) func(string) error {
	return func(text string) error {
		value, err := parse(text)
		if err == nil {
			*field = value
		}
		return err
	}
}

func invalidValue(text, format string, args ...any) error {
	return fmt.Errorf("%s: want %s", policy.Quote(text), fmt.Sprintf(format, args...))
}

func anyText(text string) (string, error) { return text, nil }

func oneOf[T ~string](choices ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		if choice := T(strings.ToLower(text)); slices.Contains(choices, choice) {
			return choice, nil
		}
		return "", invalidValue(text, "one of %q", choices)
	}
}

func number(lowest, highest int) func(string) (int, error) {
	return func(text string) (int, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < lowest || n > highest {
			return 0, invalidValue(text, "a whole number from %d to %d", lowest, highest)
		}
		return n, nil
	}
}

// duration takes a bare number as seconds.
func duration(shortest, longest time.Duration) func(string) (time.Duration, error) {
	return func(text string) (time.Duration, error) {
		d, err := time.ParseDuration(text)
		if _, notBare := strconv.ParseFloat(text, 64); notBare == nil {
			d, err = time.ParseDuration(text + "s")
		}
		if err != nil || d < shortest || d > longest {
			return 0, invalidValue(text, "seconds, or a duration such as 90s, from %s to %s", shortest, longest)
		}
		return d, nil
	}
}

// list parses comma-separated items, and skips blank ones.
func list[T any](text string, parse func(string) (T, error)) (items []T, err error) {
	for part := range strings.SplitSeq(text, ",") {
		part = strings.TrimSpace(part)
		if part == "" {
			continue
		}
		item, err := parse(part)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, nil
}

// parseMode takes the parts in any order and case.
func parseMode(text string) (mode, error) {
	parts := strings.Split(strings.ToLower(strings.ReplaceAll(text, " ", "")), "+")
	slices.Sort(parts)
	if m, err := oneOf(modeDNS, modeNFT, modeProxy)(strings.Join(slices.Compact(parts), "+")); err == nil {
		return m, nil
	}
	return "", invalidValue(text, "%s, %s or %s", modeDNS, modeNFT, modeProxy)
}

func parseScope(text string) (nft.Scope, error) {
	name, err := oneOf("pod", "node")(text)
	if name == "node" {
		return nft.ScopeNode, nil
	}
	return nft.ScopePod, err
}

func parseListener(text string) (string, error) {
	_, port, err := net.SplitHostPort(text)
	if _, notAPort := strconv.ParseUint(port, 10, 16); err != nil || notAPort != nil {
		return "", invalidValue(text, "host:port or :port")
	}
	return text, nil
}

var interfaceForm = regexp.MustCompile(`^[A-Za-z0-9_.@+-]{1,15}\*?$`)

func parseInterface(text string) (string, error) {
	if !interfaceForm.MatchString(text) {
		return "", invalidValue(text, "a device name of at most 15 characters, which may end in *")
	}
	return text, nil
}

func parseInterfaces(text string) ([]string, error) { return list(text, parseInterface) }

func parseFeatures(text string) ([]nft.Feature, error) { return list(text, oneOf(nft.Features()...)) }

func parseWebhookKinds(text string) ([]events.Kind, error) {
	kinds, err := list(text, oneOf(events.Lookup, events.Connection, events.Request, events.Packet))
	slices.Sort(kinds)
	return slices.Compact(kinds), err
}

func parseProbeName(text string) (policy.Name, error) {
	if text == "." {
		return "", nil
	}
	name, err := policy.ParseName(text)
	if err != nil {
		return "", fmt.Errorf("%s: %w", policy.Quote(text), err)
	}
	return name, nil
}

func parsePorts(text string) (policy.Ports, error) {
	ranges, err := list(text, policy.ParsePortRange)
	return policy.MergePorts(ranges...), err
}

func parseAddresses(text string) ([]netip.Addr, error) {
	return list(text, func(item string) (netip.Addr, error) {
		addr, err := netip.ParseAddr(item)
		if err != nil || addr.Zone() != "" {
			return addr, invalidValue(item, "a bare address")
		}
		return addr.Unmap(), nil
	})
}

func parseDoHServers(text string) (policy.List, error) {
	items, _ := parseTexts(text)
	return targetList("DOH_BLOCKLIST", items, func(target policy.Target) error {
		if target.IsName() {
			return errors.New("want an address or a CIDR; names belong in deny.always")
		}
		return nil
	})
}

// targetList parses targets as a policy has them. Their places are the setting and their positions in it.
func targetList(setting string, items []string, check func(policy.Target) error) (policy.List, error) {
	var targets policy.ListBuilder
	for i, item := range items {
		target, err := policy.ParseTarget(item)
		if err != nil {
			return policy.List{}, err
		}
		if err := check(target); err != nil {
			return policy.List{}, fmt.Errorf("%s: %w", policy.Quote(item), err)
		}
		targets.Add(target, setting, i+1)
	}
	return targets.List(), nil
}

func parsePolicy(text string) (*policy.Policy, error) { return policy.ParseLenient([]byte(text)) }

func parseLevel(text string) (zapcore.Level, error) {
	level, err := zapcore.ParseLevel(strings.ToLower(text))
	if err != nil {
		return level, invalidValue(text, "debug, info, warn or error")
	}
	return min(level, zapcore.ErrorLevel), nil // the cause of an exit is always logged
}

func parseRate(text string) (nft.Rate, error) {
	periods := map[string]time.Duration{"second": time.Second, "minute": time.Minute, "hour": time.Hour, "day": 24 * time.Hour}
	count, unit, _ := strings.Cut(strings.ToLower(strings.ReplaceAll(text, " ", "")), "/")
	n, err := number(1, 10000)(count)
	if err != nil || periods[unit] == 0 {
		return nft.Rate{}, invalidValue(text, "1 to 10000 a second, minute, hour or day, such as 20/second")
	}
	return nft.Rate{Count: uint64(n), Period: periods[unit]}, nil
}

const maxAttributes = 32

func parseAttributes(text string) (map[string]string, error) {
	attributes := map[string]string{}
	_, err := list(text, func(item string) (string, error) {
		key, value, found := strings.Cut(item, "=")
		key = strings.TrimSpace(key)
		if !found || key == "" {
			return "", invalidValue(item, "key=value")
		}
		attributes[key] = strings.TrimSpace(value)
		return key, nil
	})
	if len(attributes) > maxAttributes {
		err = errors.Join(err, fmt.Errorf("at most %d pairs, got %d", maxAttributes, len(attributes)))
	}
	return attributes, err
}
