// Package framefuzz has the tests that give a core with all its features frames that need not make sense.
package framefuzz
