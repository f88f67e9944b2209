"""The census under the guard: five people stand behind each name, and noise lies under each figure.

Between the layout and the totals, `headcount` finds what five people have in common, with no count opened.
`totals` then sends only that, and `agreement` finds a site whose units or codes are not the others'.
"""
